#!lua flags=allow-oom
-- Reads a register, and first writes it if its revision is the expected one.
--
--   K.registers  group -> revision NUL written_at NUL lapses_at NUL data
--   K.lapses     groups, scored by lapses_at
--
-- In:  group; and to write: the expected revision, the new one, data, keep, whether to signal
-- Out: now, the register (or nil)

local group, expected, revision, data, keep, signal = unpack(ARGV)

local register, current = redis.call('HGET', K.registers, group), ''
if register then
  local its_revision, _, lapses_at = struct.unpack('sss', register)
  if tonumber(lapses_at) > now then current = its_revision else register = false end
end
if current ~= expected then return {now, register} end

local lapsed = redis.call('ZRANGEBYSCORE', K.lapses, '-inf', NOW, 'LIMIT', '0', '20')
if lapsed[1] then
  redis.call('HDEL', K.registers, unpack(lapsed))
  redis.call('ZREM', K.lapses, unpack(lapsed))
end
local lapses_at = string.format('%d', now + keep)
register = revision .. '\0' .. NOW .. '\0' .. lapses_at .. '\0' .. data
redis.call('HSET', K.registers, group, register)
redis.call('ZADD', K.lapses, lapses_at, group)
if signal == '1' then
  redis.pcall('PUBLISH', string.sub(K.lapses, 1, -#'lapses' - 1) .. 'changed', group)
end
return {now, register}
