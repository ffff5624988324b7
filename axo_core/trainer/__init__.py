"""AxolotlTrainer, its arguments and its mixins."""
