# Speech recognition from a table with the columns audio and text. The example's sound is tones, not speech.
extends: e2b
data: data/speech.csv
output: runs/transcribe
format: {transcribe: English}
