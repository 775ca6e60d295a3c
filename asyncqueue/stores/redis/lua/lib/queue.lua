-- The clock, the queue's settings and its format. Every script starts here.

local FORMAT = '1'

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Lua's own conversion keeps only 14 digits.
local function text(number)
  return string.format('%d', number)
end
local NOW = text(now)

local format, paused, declared, override, rescan, muted_at = unpack(redis.call(
  'HMGET', K.meta, 'format', 'paused', 'declared', 'override', 'rescan', 'muted_at'))
if format and format ~= FORMAT and format ~= '2' then
  return redis.error_reply('QUEUEFORMAT ' .. format)
end

local function stamp_format()
  if not format then redis.call('HSET', K.meta, 'format', FORMAT) end
end

-- One command for a list of any length: unpack() fails at 8,000 values.
local function bulk(command, key, arguments)
  for first = 1, #arguments, 4000 do
    redis.call(command, key, unpack(arguments, first, math.min(first + 3999, #arguments)))
  end
end
