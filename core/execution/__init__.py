"""One program in Paddle, which is imported only inside a child process or an actor."""
