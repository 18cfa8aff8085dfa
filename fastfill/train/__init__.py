"""Training: `settings.configure` makes a `config.TrainConfig`, and `loop.train` runs it."""
