# Speech translation from a table with the columns audio, text and translation. The example's sound is tones.
extends: e2b
data: data/speech.csv
output: runs/translate-speech
format: {transcribe: English, translate: French}
