"""The response cascade: a router sorts each prompt, and the weak model's answer is used as it is or once verified."""
