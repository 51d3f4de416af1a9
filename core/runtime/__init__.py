"""All that needs Paddle or Ray. They are imported only inside a child process or an actor."""
