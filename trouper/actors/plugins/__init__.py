"""What is built on hooks and plugins alone: permissions, guardrails, skills and plans."""
