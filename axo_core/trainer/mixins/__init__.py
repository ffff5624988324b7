"""One Trainer concern a file. Mixins do not import each other."""
