"""PIR, the JSON format that Paddle 3 saves."""
