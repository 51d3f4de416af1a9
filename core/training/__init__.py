"""One driver and one table interface, over the back ends local/, ray/ and fleet/."""
