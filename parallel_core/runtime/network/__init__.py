"""Workers on other machines. Only signed JSON and tensors travel on these links."""
