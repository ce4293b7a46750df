# Gemma 4 26B-A4B in 4 bits, experts included. lora.experts=true adapts them too, for about 7 GiB more.
model: google/gemma-4-26B-A4B-it
quantize: 4bit
trainer: {learning_rate: 1.0e-4}
