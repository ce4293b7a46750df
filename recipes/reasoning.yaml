# Reasoning with tools. Thoughts stay in context between the calls of a turn.
extends: e4b
data:
  - path: data/reasoning.jsonl
    format: {tools: data/harbour-tools.json}
output: runs/reasoning
