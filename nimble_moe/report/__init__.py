"""`nimble-moe report`: the JSON of `bench`, `simulate` or `demo` as one HTML page, or as a chart.

charts      bar charts of the gains and of each entrant's time
page        checks a document, says what limits each case, and fills in the template
page.html   the Jinja template
"""
