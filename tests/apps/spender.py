"""Two agents on the server at OPENAI_BASE_URL, at a dollar for each thousand tokens of output."""

from trouper import Agent, Budget, Model, Price

model = Model("openai:m", price=Price(input=0, output=1000), max_tokens=100)
counted = Agent("counted", model=model, budgets=Budget(requests=20))
priced = Agent("priced", model=model, budgets=Budget(usd=2))
