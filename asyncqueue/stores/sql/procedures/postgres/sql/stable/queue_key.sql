-- A queue's key, as `tables.key_of` computes it: 63 bits of its name's BLAKE2b digest (RFC 7693),
-- which PostgreSQL doesn't have built in.

CREATE OR REPLACE FUNCTION {queuekey}(name text) RETURNS int8
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    iv CONSTANT int8[] := ARRAY[
        x'6a09e667f3bcc908', x'bb67ae8584caa73b', x'3c6ef372fe94f82b', x'a54ff53a5f1d36f1',
        x'510e527fade682d1', x'9b05688c2b3e6c1f', x'1f83d9abfb41bd6b', x'5be0cd19137e2179'
    ]::int8[];
    -- For each round, the order in which the block's words are mixed in.
    orders CONSTANT text[] := ARRAY[
        '0123456789abcdef', 'ea489fd61c02b753', 'b8c052fdae367194', '7931dcbe265a40f8',
        '905724afe1bc683d', '2c6a0b834d75fe19', 'c51fed4a0763928b', 'db7ec13950f4862a',
        '6fe9b308c2d714a5', 'a2847615fb9e3cd0'
    ];
    -- The four columns of the state, and then its four diagonals.
    quarters CONSTANT int[] := ARRAY[
        [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15], [4, 8, 12, 16],
        [1, 6, 11, 16], [2, 7, 12, 13], [3, 8, 9, 14], [4, 5, 10, 15]
    ];
    rotations CONSTANT int[] := ARRAY[32, 24, 16, 63];
    low CONSTANT int8 := x'ffffffff'::int8;
    message bytea := convert_to(name, 'UTF8');
    size CONSTANT int := length(message);
    hash int8[] := iv;
    state int8[];
    words int8[];
    quarter int[];
    next_word int;
    sum_at int;
    other_at int;
    mixed_at int;
    word int8;
    carry int8;
    digest int8 := 0;
BEGIN
    hash[1] := hash[1] # x'01010008'::int8;  -- no key, and a digest of 8 bytes
    message := message || decode(repeat('00', 128), 'hex');
    FOR start IN 0 .. GREATEST(size - 1, 0) BY 128 LOOP
        words := array_fill(0, ARRAY[16]);
        FOR n IN 0 .. 127 LOOP
            words[n / 8 + 1] := words[n / 8 + 1]
                | (get_byte(message, start + n)::int8 << n % 8 * 8);
        END LOOP;
        state := hash || iv;
        state[13] := state[13] # LEAST(start + 128, size);
        state[15] := CASE WHEN start + 128 >= size THEN ~state[15] ELSE state[15] END;
        FOR round IN 0 .. 11 LOOP
            next_word := 1;
            FOREACH quarter SLICE 1 IN ARRAY quarters LOOP
                FOR step IN 1 .. 4 LOOP
                    -- Odd steps add b and a word to a, and mix a into d; even ones d, c and b.
                    sum_at := quarter[3 - step % 2 * 2];
                    other_at := quarter[4 - step % 2 * 2];
                    mixed_at := quarter[2 + step % 2 * 2];
                    word := step % 2 * words[
                        strpos(orders[1], substr(orders[round % 10 + 1], next_word, 1))
                    ];
                    next_word := next_word + 1 - step % 2;
                    -- In halves, because a sum that wraps around is an error.
                    carry := (state[sum_at] & low) + (state[other_at] & low) + (word & low);
                    state[sum_at] := (carry & low) | (
                        ((state[sum_at] >> 32) + (state[other_at] >> 32) + (word >> 32)
                            + (carry >> 32)) << 32
                    );
                    word := state[mixed_at] # state[sum_at];
                    state[mixed_at] := (word::bit(64) >> rotations[step])::int8
                        | (word << 64 - rotations[step]);
                END LOOP;
            END LOOP;
        END LOOP;
        FOR n IN 1 .. 8 LOOP
            hash[n] := hash[n] # state[n] # state[n + 8];
        END LOOP;
    END LOOP;
    FOR n IN 0 .. 7 LOOP
        digest := (digest << 8) | ((hash[1] >> n * 8) & 255);
    END LOOP;
    RETURN (digest::bit(64) >> 1)::int8;
END $$;
