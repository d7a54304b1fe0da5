"""The functions behind the commands, by topic. `public` has them as users see them."""
