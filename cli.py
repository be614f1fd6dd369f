"""Run the three tools from a checkout: `python cli.py oil|oia|fcformer ...`."""

import click

import fcformer.cli
import oia.cli
import oil.cli

if __name__ == "__main__":
    click.Group(commands={"oil": oil.cli.main, "oia": oia.cli.main, "fcformer": fcformer.cli.main})()
