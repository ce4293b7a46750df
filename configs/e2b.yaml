# Gemma 4 E2B in bf16. With quantize=4bit it fits a small card.
model: google/gemma-4-E2B-it
trainer: {learning_rate: 2.0e-4}
