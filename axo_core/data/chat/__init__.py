"""Messages, chat templates, and which of their tokens are trained."""
