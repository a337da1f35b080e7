"""Traffic to plan and to race on: generated, or recorded from a real model. No torch."""
