"""The named operations of language models. Each is a formula, so none has a kernel of its own."""
