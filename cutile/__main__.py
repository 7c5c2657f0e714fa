from cutile.cli import main

main(prog_name="cutile")
