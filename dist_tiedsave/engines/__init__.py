"""Where the bytes are. An engine only describes: which part of each tensor this rank holds, as live memory."""
