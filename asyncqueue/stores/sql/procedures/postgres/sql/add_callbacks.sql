-- Gives each of `ids` its item of `callbacks`.
CREATE PROCEDURE @add_callbacks({VERB}) LANGUAGE plpgsql AS $$
DECLARE
    q @queue;
BEGIN
    CALL @begin();
    q := @lock_queue(in_key, in_name, in_floor, true);
    q := @give_callbacks(q, @texts_in(request -> 'ids'), @texts_in(request -> 'callbacks'));
    CALL @commit(level, q, notices);
END $$;
