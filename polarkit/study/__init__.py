"""From a scored table to shares: drawing posts to label, joining their answers, and estimating."""
