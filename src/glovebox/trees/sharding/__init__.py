"""A fit on a pool: members keep the binned rows, and the lead adds up their histograms."""
