#!lua flags=allow-oom
-- Reads a register, and first writes it if its revision is the expected one. The registers of one
-- name have keys of their own.
--
--   K.registers  group -> revision NUL written_at NUL lapses_at NUL data
--   K.lapses     groups, scored by lapses_at
--
-- In:  group; and to write: the expected revision, the new one, data, keep, the channel to tell
-- Out: now, the register (or nil)

local group, expected, revision, data, keep, channel = unpack(ARGV)

local register, current = redis.call('HGET', K.registers, group), ''
if register then
  local its_revision, _, lapses_at = struct.unpack('sss', register)
  if tonumber(lapses_at) > now then current = its_revision else register = false end
end
if current ~= expected then return {now, register} end

local lapsed = Index.due(K.lapses, 20)
Util.bulk('HDEL', K.registers, lapsed)
Util.bulk('ZREM', K.lapses, lapsed)

local lapses_at = Util.text(now + keep)
register = revision .. '\0' .. NOW .. '\0' .. lapses_at .. '\0' .. data
redis.call('HSET', K.registers, group, register)
redis.call('ZADD', K.lapses, lapses_at, group)
if channel ~= '' then redis.pcall('PUBLISH', channel, group) end
return {now, register}
