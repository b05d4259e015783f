"""Run the result on its target's real engine, and find other forms for the nodes that the engine gets wrong."""
