"""Files in the state folder that have one owner and survive a crash."""
