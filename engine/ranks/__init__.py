"""What makes several processes one tensor-parallel replica. Importing any of it imports torch."""
