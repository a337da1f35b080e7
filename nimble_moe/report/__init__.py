"""`nimble-moe report`: a recording, or a benchmark's JSON, as one HTML page or as a chart.

timeline         a recording's slow links and times over its calls, and sentences on them
timeline_chart   draws that timeline
charts           bar charts of the gains and of each entrant's time
page             checks a document, says what limits each case, and fills in the template
page.html        the Jinja template
"""
