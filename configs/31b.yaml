# Gemma 4 31B in 4 bits. Its gradient norm is reported to spike, so it is clipped harder.
model: google/gemma-4-31B-it
quantize: 4bit
trainer: {learning_rate: 1.0e-4, max_grad_norm: 0.3}
