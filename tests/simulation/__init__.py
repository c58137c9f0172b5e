"""The real engine, driver, recorder and `answer_wake` in a world that one seed decides."""
