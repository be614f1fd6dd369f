"""For `torchrun -m fcformer train`."""

from fcformer.cli import main

main(prog_name="fcformer")
