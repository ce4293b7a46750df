# Gemma 4 12B in 4 bits.
model: google/gemma-4-12B-it
quantize: 4bit
trainer: {learning_rate: 1.0e-4}
