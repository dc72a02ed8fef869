"""What every experiment shares: planning and running jobs, estimates, and plots."""
