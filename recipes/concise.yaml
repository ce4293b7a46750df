# Concise thinking. Serve the model with the same system instruction.
extends: e4b
data: data/concise.jsonl
output: runs/concise
format:
  thinking: "on"
  system: Think briefly. Write down only the steps that the answer needs.
