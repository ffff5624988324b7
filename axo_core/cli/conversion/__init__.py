"""Reads the configs of Axolotl and TRL, for `axo convert`."""
