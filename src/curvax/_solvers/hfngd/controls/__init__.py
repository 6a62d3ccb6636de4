"""Step controls: how a step chooses its damping and its length."""
