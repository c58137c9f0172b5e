"""What Tailrace puts on the wire: events, subjects and error codes, each defined once."""
