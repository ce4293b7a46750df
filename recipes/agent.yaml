# Long agent runs. Each turn's thought_summary stands in for its thoughts in later turns.
extends: 26b-a4b
data:
  - path: data/agent.jsonl
    format: {tools: data/harbour-tools.json}
output: runs/agent
batch_size: 8
