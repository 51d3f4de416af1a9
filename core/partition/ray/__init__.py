"""The split for ampify's own servers, which run the program's own update, hosted on Ray."""
