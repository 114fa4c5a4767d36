"""Search spaces, and the durable record of trials from which a search resumes."""
