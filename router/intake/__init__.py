"""From what a client sent to what the workers are asked: the rules, the token ids and the sampling."""
