"""What `ChatTemplate` is built from: sandboxed rendering, and rewrites for templates that drop messages."""
