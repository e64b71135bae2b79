//! Sessions and the turn pipeline, over gRPC and HTTP.
