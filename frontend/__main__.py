"""`python -m frontend`."""

from .cli import app

app(prog_name="frontend")
