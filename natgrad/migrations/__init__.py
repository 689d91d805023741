"""What earlier releases stored, brought to today's layouts. No other code reads an old layout."""
