# Gemma 4 E4B in bf16. With quantize=4bit it fits an 8 GB card.
model: google/gemma-4-E4B-it
trainer: {learning_rate: 2.0e-4}
