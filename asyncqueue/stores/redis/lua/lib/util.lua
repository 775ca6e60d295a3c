-- Ways round the limits of Lua in Redis.

-- unpack() fails at 8,000 values, and some hosted servers take fewer than 4,000 arguments.
local CHUNK = 2000

-- Lua's own conversion keeps only 14 digits.
function Util.text(number)
  return string.format('%d', number)
end

-- Runs a command on a list of any length, which may be empty.
function Util.bulk(command, key, arguments)
  local size = #arguments
  for first = 1, size, CHUNK do
    redis.call(command, key, unpack(arguments, first, math.min(first + CHUNK - 1, size)))
  end
end

function Util.append_pair(list, first, second)
  local size = #list
  list[size + 1], list[size + 2] = first, second
end

-- The names in a string that has NUL between them.
function Util.split(joined)
  local names = {}
  for name in string.gmatch(joined, '%Z+') do names[#names + 1] = name end
  return names
end

-- The items in a string that has each one's length before it.
function Util.unframe(framed)
  local items, at = {}, 1
  while at <= #framed do
    local item
    item, at = struct.unpack('>I4c0', framed, at)
    items[#items + 1] = item
  end
  return items
end
