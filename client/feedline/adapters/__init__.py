"""What training frameworks need of a dataset. A framework is imported only when it is used."""
