from gemma4_ft.cli import main

main(prog_name="gemma4-ft")
