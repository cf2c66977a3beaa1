"""The HTML page, the tables and the plots of every report."""
