#!lua flags=no-writes
-- Reads the registers of one name that have not lapsed; see swap.lua.
--
-- In:  the most to read
-- Out: now, {group}, {register}

local groups = redis.call('ZRANGEBYSCORE', K.lapses, '(' .. NOW, '+inf', 'LIMIT', '0', ARGV[1])
return {now, groups, groups[1] and redis.call('HMGET', K.registers, unpack(groups)) or {}}
